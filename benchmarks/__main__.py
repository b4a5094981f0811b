"""Print Markdown tables that compare each job with a peer library, on one thread. Linux only."""

import argparse

from . import (
    binary_inpainting,
    classifier_accuracy,
    directory_jobs,
    function_timing,
    guides,
    kernel_speed,
    large_images,
    microstructure_accuracy,
    radiomics,
    segmentation_accuracy,
    size_scaling,
    structure_preservation,
    synthesis_quality,
    synthesis_speed,
    texture_recognition,
    transfer,
    transport,
    widgets,
)
from .harness import MissingDatasetError, limit_cores

SECTIONS = {
    "papers": kernel_speed.run_papers,
    "threads": kernel_speed.run_threads,
    "fill-quality": binary_inpainting.run_quality,
    "fill-sizes": structure_preservation.run_hole_sizes,
    "fill-artifacts": structure_preservation.run_artifacts,
    "networks": synthesis_quality.run_networks,
    "fill-kinds": synthesis_quality.run_image_kinds,
    "fill-volumes": synthesis_quality.run_volumes,
    "slices": synthesis_quality.run_slices,
    "ensembles": synthesis_quality.run_ensembles,
    "guides": guides.run_fills,
    "guides-unseen": guides.run_held_out,
    "trends": guides.run_trends,
    "fill-speed": binary_inpainting.run_speed,
    "fill-speed-kinds": synthesis_speed.run_speed,
    "fill-large": synthesis_speed.run_large,
    "measurements": kernel_speed.run_measurements,
    "volume-measurements": kernel_speed.run_volume_measurements,
    "error-bars": kernel_speed.run_error_bars,
    "classification": texture_recognition.run_classification,
    "cells": classifier_accuracy.run_cells,
    "unfamiliar": classifier_accuracy.run_novelty,
    "photographs": classifier_accuracy.run_photographs,
    "segmentation": texture_recognition.run_segmentation,
    "micrographs": segmentation_accuracy.run_micrographs,
    "segment-paint": segmentation_accuracy.run_annotation_types,
    "segment-unseen": segmentation_accuracy.run_held_out,
    "segment-transfer": transfer.run_cohorts,
    "segment-acquisition": transfer.run_acquisitions,
    "segment-unfamiliar": transfer.run_novelty,
    "segment-study": transfer.run_study,
    "segment-thin": segmentation_accuracy.run_thin_structures,
    "segment-volumes": segmentation_accuracy.run_volumes,
    "description": microstructure_accuracy.run_describe,
    "surfaces": microstructure_accuracy.run_surfaces,
    "tortuosity": transport.run_tortuosity,
    "tortuosity-large": transport.run_large,
    "pore-sizes": transport.run_pore_sizes,
    "interval-coverage": transport.run_coverage,
    "likeness-pairs": microstructure_accuracy.run_pairs,
    "likeness-fills": microstructure_accuracy.run_fills,
    "likeness-unseen": microstructure_accuracy.run_held_out,
    "radiomics-compliance": radiomics.run_compliance,
    "radiomics-speed": radiomics.run_speed,
    "stacks": large_images.run_stacks,
    "large": large_images.run_large,
    "folders": directory_jobs.folders,
    "functions": function_timing.run_functions,
    "planes": size_scaling.run_planes,
    "volumes": size_scaling.run_volumes,
    "commands": size_scaling.run_commands,
    "widgets": widgets.benchmark_clicks,
    "widget-kinds": widgets.benchmark_input_kinds,
    "first-use": widgets.benchmark_first_use,
}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all by default")
    names = parser.parse_args().sections or list(SECTIONS)
    if unknown := set(names) - set(SECTIONS):
        parser.error(f"unknown section: {unknown.pop()}")
    for name in names:
        print(f"\n## {name}\n\n{SECTIONS[name].__doc__}")
        try:
            with limit_cores(1):
                SECTIONS[name]()
        except MissingDatasetError as error:
            print(f"\nSkipped: {error}.")


if __name__ == "__main__":
    main()
