"""The `binatex` command. It needs no Qt and no display, and imports only what its job uses."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from threading import Event, Thread
from typing import Any, NamedTuple

from tqdm import tqdm

from ..batch.directory_options import DIRECTORY_JOB_OPTIONS
from ..core.progress import ProgressMonitor, use_monitor
from .arguments import COMMAND_OPTIONS, add_flags

EXIT_SOME_FAILED = 1
EXIT_ERROR = 2  # As for argparse's usage errors.
EXIT_INTERRUPTED = 130  # As a shell reports SIGINT.
_REFRESH_SECONDS = 0.2
# If stderr is not a terminal, every refresh of the progress bar stays in the log.
_LOG_REFRESH_SECONDS = 10.0


class _CommandHelp(NamedTuple):
    summary: str
    output: str
    examples: list[str]
    # The placeholder and the help of a directory job's input.
    source: tuple[str, str] = ("FOLDER", "a directory of images")


_HELP = {
    "measure": _CommandHelp(
        "Measure the texture of each image of a directory, or of each of its objects.",
        "the CSV table to write",
        [
            "binatex measure images -o table.csv",
            "binatex measure plate -o table.csv --channels d0 d1 --label-pattern '*_nuclei.tif'",
            "binatex measure scans -o table.csv --labels masks --ndim 3 --relations glcm_1",
        ],
    ),
    "classify": _CommandHelp(
        "Classify each image of a directory, or each of its objects, with a saved classifier.",
        "the CSV table to write",
        [
            "binatex classify images --model cells.binatex -o table.csv",
            "binatex classify plate --model cells.binatex -o table.csv --channels d0 d1",
            "binatex classify slides --model cells.binatex -o table.csv --labels results/objects",
        ],
    ),
    "segment": _CommandHelp(
        "Segment each image of a directory with a saved segmenter.",
        "the directory for a label TIFF of each image, and for areas.csv",
        [
            "binatex segment images --model walls.binatex -o results",
            "binatex segment images --model walls.binatex -o results --pattern '*_bse.tif'",
            "binatex segment slides --model nuclei.binatex -o results --split 2 --min-size 20",
        ],
    ),
    "radiomics": _CommandHelp(
        "Compute IBSI's radiomics features of each region of one image, or of a cohort.",
        "the CSV table to write",
        [
            "binatex radiomics ct.nii.gz --labels tumour.nii.gz -o table.csv --bin-width 25",
            "binatex radiomics scans -o table.csv --labels masks --resample-spacing 2 2 2",
            "binatex radiomics cohort.csv -o table.csv --families glcm --relations mc_2_5 mr_4",
        ],
        (
            "INPUT",
            "an image; a directory of images; or a CSV file with the columns image and mask, whose "
            "paths are relative to it, and whose other columns are copied to the table",
        ),
    ),
    "describe": _CommandHelp(
        "Measure each phase's volume fraction, surface, pore sizes, tortuosity and interfaces.",
        "the CSV table to write, with a row for each phase",
        [
            "binatex describe rock.tif -o table.csv --phases 1 --spacing 2 2 2 --unit um",
            "binatex describe electrodes -o table.csv --conductivities 0=0 1=1 2=500 --no-sizes",
            "binatex describe scan -o table.csv --slices --threshold 108 --region core.png",
        ],
        ("INPUT", "a segmented image or volume, or a directory of them"),
    ),
    "inpaint": _CommandHelp(
        "Fill the holes of one image, volume or grid.",
        "the image or grid to write",
        [
            "binatex inpaint scan.tif --hole scratch.png -o repaired.tif",
            "binatex inpaint facies.gslib --count 10 -o filled.gslib",
        ],
    ),
    "synthesize": _CommandHelp(
        "Make a new image or volume of an example's texture.",
        "the image or grid to write",
        [
            "binatex synthesize sand.png --shape 1024 1024 --seamless -o tile.png",
            "binatex synthesize section.tif --shape 128 128 128 --count 5 -o volumes.tif",
        ],
    ),
}
_DIRECTORY_EPILOG = """\
A file that cannot be processed gets a row with its error, and the run continues. After Ctrl-C or
a crash, the same command resumes. Without --overwrite, an existing output is replaced only if it
is this job's unedited result for the same directory.

exit status:
  0 on success; 1 if some files failed; 2 if the job could not be done; 130 after Ctrl-C"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    keywords = vars(_create_parser().parse_args(arguments))
    job = keywords.pop("job")
    is_quiet = keywords.pop("quiet", False)
    run_job = _run_directory_job if job in DIRECTORY_JOB_OPTIONS else _run_file_job
    try:
        with _show_progress(job, is_quiet):
            summary, exit_status = run_job(job, **keywords)
    except KeyboardInterrupt:
        advice = " Run the same command to resume." if job in DIRECTORY_JOB_OPTIONS else ""
        print(f"Stopped.{advice}", file=sys.stderr)
        return EXIT_INTERRUPTED
    except (ValueError, TypeError, OSError, MemoryError) as error:
        print(f"binatex: {str(error) or 'There is not enough memory.'}", file=sys.stderr)
        return EXIT_ERROR
    if not is_quiet:
        encoding = sys.stdout.encoding or "ascii"  # It may lack some characters of a path.
        print(summary.encode(encoding, "backslashreplace").decode(encoding))
    return exit_status


def _create_parser() -> argparse.ArgumentParser:
    def format_examples(lines: list[str]) -> str:
        return "\n  ".join(["examples:", *lines])

    parser = argparse.ArgumentParser(
        "binatex",
        description="Texture analysis without a display. 'binatex JOB --help' lists its options.",
        epilog=format_examples([help_text.examples[0] for help_text in _HELP.values()]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=version("napari-binatex"))
    subparsers = parser.add_subparsers(dest="job", metavar="JOB", required=True)
    for job, help_text in _HELP.items():
        notes = f"\n\n{_DIRECTORY_EPILOG}" if job in DIRECTORY_JOB_OPTIONS else ""
        subparser = subparsers.add_parser(
            job,
            help=help_text.summary,
            description=help_text.summary,
            epilog=format_examples(help_text.examples) + notes,
            argument_default=argparse.SUPPRESS,  # The defaults of the options class then apply.
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        _add_arguments(subparser, job)
    return parser


def _add_arguments(parser: argparse.ArgumentParser, job: str) -> None:
    add_argument = parser.add_argument
    if job in DIRECTORY_JOB_OPTIONS:
        metavar, help_text = _HELP[job].source
        add_argument("directory", metavar=metavar, help=help_text)
    elif job == "inpaint":
        add_argument("inputs", metavar="IMAGE", help="an image file, an OME-Zarr or a text grid")
    else:
        help_text = "an image, a grid or a saved fit; three sections (xy xz yz); or five betas"
        add_argument("inputs", metavar="EXAMPLE", nargs="+", help=help_text)
    add_argument("-o", "--output", required=True, help=_HELP[job].output)
    if job in ("classify", "segment"):
        add_argument("--model", required=True, help="a .binatex file, as from Save model")
    add_flags(parser, job)
    if job in DIRECTORY_JOB_OPTIONS:
        add_argument("--scheduler", metavar="ADDRESS", help="run on this dask.distributed cluster")
    add_argument("-q", "--quiet", action="store_true", help="print only errors")


def _run_directory_job(
    job: str, directory: str, output: str, scheduler: str | None = None, **keywords: Any
) -> tuple[str, int]:
    """Run a job of the resumable runner. Return the text to print, and the exit status."""
    from ..batch.directory_jobs import DirectoryJob
    from ..io.models.serialization import load_model

    if "model" in keywords:
        keywords["model"] = load_model(keywords["model"])
    directory_job = DirectoryJob.from_arguments(job, directory, output, **keywords)
    with nullcontext() if scheduler is None else _connect_client(scheduler):
        summary = directory_job.run(output)
    return str(summary), EXIT_SOME_FAILED if summary.failed_count else 0


def _connect_client(address: str) -> Any:
    """Connect to a dask.distributed scheduler. While the client is open, jobs run there."""
    try:
        from distributed import Client
    except ImportError:
        raise ValueError("--scheduler needs the package distributed. Install it.") from None
    return Client(address)


def _run_file_job(job: str, inputs: Any, output: str, **keywords: Any) -> tuple[str, int]:
    """Run inpaint or synthesize. Return the text to print, and the exit status."""
    from .file_commands import inpaint_file, synthesize_file

    options: Any = COMMAND_OPTIONS[job](**keywords)
    run_command: Any = inpaint_file if job == "inpaint" else synthesize_file
    run_command(inputs, output, **keywords | {"rng": options.rng})
    return f"Saved {output}.", 0


@contextmanager
def _show_progress(job: str, is_quiet: bool) -> Iterator[None]:
    """Show a progress bar, and the messages about skipped input, while this thread works."""
    skip_messages: list[str] = []
    monitor = ProgressMonitor(skip_messages=skip_messages)
    done_event = Event()
    tqdm.monitor_interval = 0  # Its monitor thread is not needed, and would prevent forking.
    bar = tqdm(
        total=1.0,
        desc=job,
        bar_format="{desc} {percentage:3.0f}%|{bar}| {elapsed} elapsed, {remaining} remaining",
        disable=is_quiet,
        mininterval=0 if sys.stderr.isatty() else _LOG_REFRESH_SECONDS,
        miniters=0,
    )

    def refresh_display() -> None:
        while skip_messages:
            tqdm.write(skip_messages.pop(0), sys.stderr)
        bar.update(max(min(monitor.progress, 1.0) - bar.n, 0.0))

    def refresh_until_done() -> None:
        while not done_event.wait(_REFRESH_SECONDS):
            refresh_display()

    refresh_thread = Thread(target=refresh_until_done, name="binatex-progress", daemon=True)
    refresh_thread.start()
    try:
        with use_monitor(monitor):
            yield
        monitor.progress = 1.0
    finally:
        monitor.stop_event.set()
        done_event.set()
        refresh_thread.join()
        refresh_display()
        bar.leave = monitor.progress > 0
        bar.close()
