"""Machine learning on textures: the descriptor, the classifier and the segmenter."""
