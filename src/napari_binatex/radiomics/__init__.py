"""The features of the Image Biomarker Standardisation Initiative (IBSI), per labelled region."""
