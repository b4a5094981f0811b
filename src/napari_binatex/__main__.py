"""`python -m napari_binatex` is the `binatex` command."""

import sys

from .cli.main import main

sys.exit(main())
