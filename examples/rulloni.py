"""Reproduce Rulloni's Figures 1 and 2, and the paired study of three estimators.

Usage: python rulloni.py [number of β in the study]. It writes rulloni.png.
"""

import sys
from itertools import combinations

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

import napari_binatex as bt

SHAPE = (64, 64)
FIGURE_1 = [(0, 0, 0, 2, -2), (0, 0, 0, 2, -2), (20, -20, -20, 10, 10)]
# The paper gives only four of the five parameters of Figure 2, so this β is a stand-in.
FIGURE_2 = (1, 1, 1, -2, 2)
METHODS = ("bfgs", "annealing", "borges")


def run_paired_study(image_count, rng):
    """Return (images, estimators, 2) distances di and de, omitting images that cannot be fitted."""
    rows = []
    for beta in rng.uniform(-2, 2, (image_count, 5)):
        image, seed = bt.synthesize(beta, SHAPE, rng=rng), rng.integers(2**31)
        try:
            fits = [bt.fit(image, method=method, rng=rng) for method in METHODS]
        except ValueError:
            continue
        # A common seed for all three, so that de differs only through the estimates.
        rows.append(
            [(bt.ideal_distance(beta, f), bt.empirical_distance(beta, f, rng=seed)) for f in fits]
        )
    return np.array(rows)


def print_table(distances):
    print("| distance | " + " | ".join(f"mean, {method}" for method in METHODS) + " |", end="")
    pairs = list(combinations(range(3), 2))
    print(
        "".join(f" p, {METHODS[a]} = {METHODS[b]} |" for a, b in pairs) + "\n" + "| --- " * 7 + "|"
    )
    for name, values in zip(("di", "de"), distances.T, strict=True):
        p_values = [f"{stats.ttest_rel(values[a], values[b]).pvalue:.2g}" for a, b in pairs]
        print(
            "| " + " | ".join([name, *(f"{mean:.4f}" for mean in values.mean(1)), *p_values]) + " |"
        )


def plot_figures(distances, rng):
    figure = Figure((10, 5.2), layout="constrained")
    axes = figure.subplot_mosaic("abcd;eeff")
    for panel, beta in zip("abcd", [*FIGURE_1, FIGURE_2], strict=True):
        image = bt.synthesize(beta, SHAPE, rng=rng)
        axes[panel].imshow(image, cmap="gray")
        axes[panel].set_title(f"Figure {'2a' if panel == 'd' else '1' + panel}: {beta}", size=9)
        axes[panel].axis("off")
    axes["e"].plot(bt.tx(FIGURE_2), label="tx")
    axes["e"].plot(bt.prop(image), ".", label="prop")
    axes["e"].set(title="Figure 2b", xlabel="neighbourhood j")
    axes["e"].legend(loc="upper right")
    axes["f"].boxplot(distances[..., 0], tick_labels=METHODS)
    axes["f"].set(title="Figure 3", ylabel="di to the true β", yscale="log")
    figure.savefig("rulloni.png", dpi=80)


def main(image_count=1000):
    rng = np.random.default_rng(0)
    distances = run_paired_study(int(image_count), rng)
    print(f"All three estimators could fit {len(distances)} of {image_count} images.\n")
    print_table(distances)
    plot_figures(distances, rng)


if __name__ == "__main__":
    main(*sys.argv[1:])
