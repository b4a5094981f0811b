"""The "Fit binary texture" widget."""

from functools import partial
from typing import Any

import napari
import numpy as np
import pandas as pd
from napari.layers import Labels

from ...autologistic.fit_options import LIKELIHOOD_METHODS, FitOptions
from ...autologistic.fitting import Fit
from ...autologistic.neighbourhoods import DESIGN
from ...core.phases import UNKNOWN
from ...layers import fit_layer
from ...layers.layer_job import Job
from ...layers.layer_view import LayerView
from .. import charts
from ..controls.basic_controls import (
    CollapsibleOptions,
    create_button,
    create_check_box,
    create_combo_box,
    create_form,
    create_label,
    create_planes_choice,
    create_row,
    set_choices,
)
from ..controls.binarization import ForegroundControls
from ..controls.layer_controls import LayerChoice
from ..controls.option_controls import OptionControls
from ..controls.result_views import BinaryPreview, Table
from ..panel import Panel
from ..viewer_state import is_stack

# The index of β at each position of the 3x3 neighbourhood.
_BETA_INDICES = np.array([[3, 1, 4], [2, 0, 2], [4, 1, 3]])
# The half-width of a 95% interval, in standard errors.
_Z_95 = 1.96
_VERDICTS = {
    True: "The model reproduces this texture: its sample (right) matches the image (left).",
    False: "The model does not reproduce this texture: compare the image (left) with its sample "
    "(right). To make more of it, give Synthesize the image itself.",
}


class FitWidget(Panel):
    """Fits the auto-logistic model through `layers.fit`, and shows the goodness of fit."""

    introduction = "Fit the auto-logistic model to a binary texture. First, open an image."

    def __init__(self, napari_viewer: napari.Viewer) -> None:
        super().__init__(napari_viewer, "fit")
        self.fits: dict[int, Fit] = {}
        # Prepares the goodness-of-fit job for a fit and its label. None for a loaded fit.
        self._prepare_check: Any = None
        self._check_runner = self.create_runner()
        self._create_inputs()
        self._create_results()
        self.run_button = create_button("Fit", "Fit the auto-logistic model.", self._run_fit)
        self.load_button = create_button(
            "Load fit",
            "Show a saved fit.",
            lambda: self.files.load_model("Fit", self._show_loaded_fit),
        )
        self.watch_controls(self.image, self.regions)
        self.region.changed.connect(self._show_fit, max_args=0)
        self.build_steps(
            {
                "Input": [create_form(self.image, self.regions, self.planes)],
                "Settings": [
                    self.foreground.widget,
                    CollapsibleOptions(*self.job_options.list_others(), self.prior),
                ],
            },
            [self.run_button, self.load_button],
            {
                "Model": [
                    create_form(self.region),
                    self.summary,
                    self.beta,
                    self.verdict,
                    create_row(self.image_preview, self.sample_preview),
                    self.synthesize_button,
                ],
                "prop against tx": [
                    self.plot,
                    create_row(self.neighbourhood, self.neighbourhood_label),
                ],
            },
            [self._export_buttons],
        )

    def _create_inputs(self) -> None:
        self.image = LayerChoice(self.viewer, "Image", "The binary texture to fit.")
        self.regions = LayerChoice(
            self.viewer,
            "Regions",
            "Fit each label of this layer separately.",
            (Labels,),
            "whole image",
        )
        self.planes = create_planes_choice()
        self.foreground = self.create_foreground_controls(ForegroundControls, self.planes)
        self.job_options = OptionControls(FitOptions)
        self.prior = create_check_box(
            "Weak prior", "Keep β finite on perfectly regular textures.", True
        )

    def _create_results(self) -> None:
        self.region = create_combo_box("Label", {}, "The region whose fit is shown.")
        self.beta = Table(
            "Each neighbour's β, with its 95% interval; the centre is the field. Positive repels.",
        )
        self.beta.horizontalHeader().hide()
        self.beta.stretch_columns()
        self.summary = create_label()
        self.verdict = create_label()
        self.neighbourhood_label = create_label()
        self.plot = self.create_plot(
            260,
            "A dot's size shows how many pixels have that neighbourhood. Point at one to see it.",
        )
        self.plot.hovered.connect(self._on_hover)
        self.neighbourhood = BinaryPreview(
            42, "One arrangement with these sums. White is foreground; grey is the centre."
        )
        self.neighbourhood.setFixedWidth(48)
        self.image_preview = BinaryPreview(128, "A part of the image.")
        self.sample_preview = BinaryPreview(128, "A sample of the fitted model.")
        self.synthesize_button = create_button(
            "Synthesize from it", "Send this fit to Synthesize.", self._send_to_synthesize
        )
        self.save_plot_button = create_button(
            "Save plot", "Save the plot as an image.", lambda: self.files.save_plot(self.plot)
        )
        self.save_table_button = create_button(
            "Save table",
            "Save β and the counts as CSV.",
            lambda: self.files.save_table("fit", fit_layer.build_fit_table(self.fits)),
        )
        self.save_button = create_button(
            "Save fit", "Save this fit to a file.", lambda: self.files.save_model(self.fitted)
        )
        self._export_buttons = [self.save_table_button, self.save_plot_button, self.save_button]
        for button in self._export_buttons:
            button.enabled = False

    @property
    def fitted(self) -> Fit:
        return self.fits[self.region.value]

    def update_controls(self) -> None:
        self.planes.visible = is_stack(self.image.value)
        self.foreground.set_image(self.image.value, region=self.regions.value)

    def _run_fit(self) -> None:
        image = self.image.value
        regions = self.regions.value
        selection = {"planes": self.planes.value, "foreground": self.foreground.value}

        def prepare_job() -> Job[tuple[dict[int, Fit], str]]:
            options = self.job_options.get_values()
            options |= {"errors": options["method"] in LIKELIHOOD_METHODS, "rng": 0}
            if not self.prior.value:
                options["prior_sd"] = None
            job = fit_layer.fit.job(image, regions, **selection, **options)
            plane_note = LayerView(image, self.planes.value).format_note()
            return Job(job.work, lambda fits: (fits, plane_note))

        def show_result(result: tuple[dict[int, Fit], str]) -> None:
            fits, plane_note = result
            self._prepare_check = lambda fitted, label: fit_layer.check_fit.job(
                fitted, image, regions, label, **selection
            )
            self._show_fits(fits)
            subject = f"{len(fits)} region(s)" if regions else "the image"
            self.show_status(f"Fitted {subject}.{plane_note}")

        self.run_job("Fitting", prepare_job, show_result, image, regions)

    def _show_loaded_fit(self, fitted: Fit) -> None:
        self._prepare_check = None
        self._show_fits({1: fitted})

    def _show_fits(self, fits: dict[int, Fit]) -> None:
        self.fits = fits
        set_choices(self.region, [(str(label), label) for label in fits])
        self.region.visible = len(fits) > 1
        self.result_tabs.set_pages_visible(True)
        for button in self._export_buttons:
            button.enabled = True
        self._show_fit()

    def _show_fit(self) -> None:
        """Show the selected label's β and plot, and start its goodness-of-fit check."""
        fitted = self.fitted
        cells = [f"{value:+.2f}" for value in fitted.beta]
        if fitted.stderr is not None and np.isfinite(fitted.stderr).all():
            cells = [
                f"{cell} ± {_Z_95 * error:.2f}"
                for cell, error in zip(cells, fitted.stderr, strict=True)
            ]
        self.beta.show_table(pd.DataFrame(np.array(cells)[_BETA_INDICES]))
        separation_note = (
            " The counts alone do not fix β, so it has no error bars." if fitted.separated else ""
        )
        self.summary.value = (
            f"β on the 3×3 neighbourhood, from {fitted.totals.sum():,} pixels.{separation_note}"
        )
        self.plot.set_chart(partial(charts.plot_prop_and_tx, fitted=fitted))
        self._show_neighbourhood(int(fitted.totals.argmax()))
        self.verdict.value = ""
        self.image_preview.clear()
        self.sample_preview.clear()
        self._check_runner.stop()
        if self._prepare_check:
            self._check_runner.start(
                partial(self._prepare_check, fitted, self.region.value), self._show_check
            )

    def _show_check(self, result: fit_layer.FitCheck) -> None:
        self.verdict.value = _VERDICTS[result.reproduces]
        self.image_preview.show_states(result.image)
        self.sample_preview.show_states(result.sample)

    def _on_hover(self, x_value: float) -> None:
        self._show_neighbourhood(min(max(round(x_value), 0), 80))

    def _show_neighbourhood(self, index: int) -> None:
        """Draw one of the 81 neighbourhoods, and show its probabilities."""
        fitted = self.fitted
        sums = DESIGN[index].astype(int)
        # Of two opposite neighbours, the first is set by a sum of 1 and both by a sum of 2.
        is_second = np.arange(9).reshape(3, 3) > 4
        state = (sums[_BETA_INDICES] > is_second).astype(np.uint8)
        state[1, 1] = UNKNOWN
        self.neighbourhood.show_states(state)
        total = fitted.totals[index]
        observed_text = f"prop {fitted.prop[index]:.3f} of {total:,} pixels" if total else "unseen"
        self.neighbourhood_label.value = (
            f"j = {index}, sums {tuple(sums[1:].tolist())}\n"
            f"tx {fitted.tx[index]:.3f}, {observed_text}"
        )

    def _send_to_synthesize(self) -> None:
        self.open_widget("Synthesize").set_fit(self.fitted)
