"""How Sphinx builds the manual: `sphinx-build docs build/docs`."""

import inspect

project = "napari-binatex"
copyright = "the napari-binatex developers"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
html_title = project
default_role = "code"
myst_heading_anchors = 3
autodoc_member_order = "alphabetical"
autodoc_inherit_docstrings = False
add_module_names = False
napoleon_google_docstring = False
napoleon_use_ivar = True


def short_signature(_app, kind, _name, item, _options, _signature, _returns):
    """Leave the parameters' types to the docstring, and show what a call returns."""
    if kind not in ("function", "method"):
        return None
    signature = inspect.signature(item)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters)), inspect.formatannotation(signature.return_annotation)


def is_hidden(_app, _kind, name, _item, skip, _options):
    """Leave out the methods that scikit-learn adds to estimators for routing metadata."""
    return skip or name.endswith("_request")


def setup(app):
    app.connect("autodoc-skip-member", is_hidden)
    app.connect("autodoc-process-signature", short_signature)
