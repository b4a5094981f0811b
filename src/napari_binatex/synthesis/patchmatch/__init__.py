"""The example-based engine: patch optimisation on a pyramid, for any values, in 2-D and 3-D.

1. `encoding` maps values to a few uint8 features per pixel.
2. `exemplar` builds a pyramid of the example's features, with a `PatchIndex` at each level.
3. `optimisation` alternates two steps, from the coarsest level to the finest: `search` updates the
   nearest-neighbour field (`nnf`) of the overlapping patches on a canvas, and `voting` averages
   the matches into the free pixels.
4. `reconstruction` copies the example's values. It blends the seams between grey patches, and
   passes phases to `refinement`, which adjusts their boundaries.

`conditioning` infers what lies around wells, and extends straight edges into a hole.

Arrays are (planes, rows, columns), with any channels first. A plane is a volume one voxel deep.
"Free" pixels are those to be synthesised.

References
----------
Wexler, Shechtman and Irani (2007), Space-time completion of video.
Kopf et al. (2007), Solid texture synthesis from 2D exemplars.
Barnes et al. (2009), PatchMatch.
Kaspar et al. (2015), Self tuning texture optimization.
"""
