name: napari-binatex
display_name: Binatex
categories: [Image Processing, Measurement, Segmentation]
contributions:
  commands:
    - id: napari-binatex.fit
      python_name: napari_binatex.plugin.widgets.fit_widget:FitWidget
      title: Fit binary texture
    - id: napari-binatex.synthesize
      python_name: napari_binatex.plugin.widgets.synthesize_widget:SynthesizeWidget
      title: Synthesize
    - id: napari-binatex.inpaint
      python_name: napari_binatex.plugin.widgets.inpaint_widget:InpaintWidget
      title: Inpaint
    - id: napari-binatex.compare
      python_name: napari_binatex.plugin.widgets.compare_widget:CompareWidget
      title: Compare textures
    - id: napari-binatex.measure
      python_name: napari_binatex.plugin.widgets.measure_widget:MeasureWidget
      title: Measure texture
    - id: napari-binatex.microstructure
      python_name: napari_binatex.plugin.widgets.microstructure_widget:MicrostructureWidget
      title: Measure microstructure
    - id: napari-binatex.classify
      python_name: napari_binatex.plugin.widgets.classify_widget:ClassifyWidget
      title: Classify texture
    - id: napari-binatex.segment
      python_name: napari_binatex.plugin.widgets.segment_widget:SegmentWidget
      title: Segment by texture
    - id: napari-binatex.model_textures
      python_name: napari_binatex.plugin.sample_data:make_model_textures
      title: Two model textures
    - id: napari-binatex.gravel_with_hole
      python_name: napari_binatex.plugin.sample_data:make_gravel_with_hole
      title: Binary gravel with a hole
    - id: napari-binatex.scratched_picture
      python_name: napari_binatex.plugin.sample_data:make_scratched_image
      title: Grey gravel with a scratch
    - id: napari-binatex.volume_with_hole
      python_name: napari_binatex.plugin.sample_data:make_volume_with_hole
      title: Three-phase volume with a hole
    - id: napari-binatex.turned_mosaic
      python_name: napari_binatex.plugin.sample_data:make_rotated_mosaic
      title: Mosaic of turned textures
    - id: napari-binatex.stained_tissue
      python_name: napari_binatex.plugin.sample_data:make_stained_tissue
      title: Stained tissue with strokes
    - id: napari-binatex.read
      python_name: napari_binatex.plugin.reader_writer:get_reader
      title: Read a text grid or GSLIB points
    - id: napari-binatex.read_medical
      python_name: napari_binatex.plugin.reader_writer:get_medical_reader
      title: Read NIfTI, NRRD, MetaImage or DICOM
    - id: napari-binatex.write
      python_name: napari_binatex.plugin.reader_writer:write
      title: Write a text grid
    - id: napari-binatex.open_image
      python_name: napari_binatex.plugin.file_actions:open_image
      title: Open image or grid, with pixel size
    - id: napari-binatex.open_directory
      python_name: napari_binatex.plugin.file_actions:open_directory
      title: Open OME-Zarr, DICOM or a directory of slices
    - id: napari-binatex.open_points
      python_name: napari_binatex.plugin.file_actions:open_points
      title: Open points (wells or samples)
    - id: napari-binatex.save_layer
      python_name: napari_binatex.plugin.file_actions:save_layer
      title: Save layer, with pixel size
    - id: napari-binatex.open_binary
      python_name: napari_binatex.plugin.file_actions:open_binary
      title: Open as binary texture
    - id: napari-binatex.save_binary
      python_name: napari_binatex.plugin.file_actions:save_binary
      title: Save as 1-bit image
  widgets:
    - command: napari-binatex.fit
      display_name: Fit binary texture
    - command: napari-binatex.synthesize
      display_name: Synthesize
    - command: napari-binatex.inpaint
      display_name: Inpaint
    - command: napari-binatex.compare
      display_name: Compare textures
    - command: napari-binatex.measure
      display_name: Measure texture
    - command: napari-binatex.microstructure
      display_name: Measure microstructure
    - command: napari-binatex.classify
      display_name: Classify texture
    - command: napari-binatex.segment
      display_name: Segment by texture
  sample_data:
    - command: napari-binatex.model_textures
      key: model_textures
      display_name: Two model textures
    - command: napari-binatex.gravel_with_hole
      key: gravel_with_hole
      display_name: Binary gravel with a hole
    - command: napari-binatex.scratched_picture
      key: scratched_picture
      display_name: Grey gravel with a scratch
    - command: napari-binatex.volume_with_hole
      key: volume_with_hole
      display_name: Three-phase volume with a hole
    - command: napari-binatex.turned_mosaic
      key: turned_mosaic
      display_name: Mosaic of turned textures
    - command: napari-binatex.stained_tissue
      key: stained_tissue
      display_name: Stained tissue with strokes
  # Only suffixes that napari does not handle, or every such file would ask which reader to use.
  readers:
    - command: napari-binatex.read
      filename_patterns: ["*.gslib", "*.sgems", "*.asc"]
      accepts_directories: false
    # napari claims these too, but cannot read them, or ignores their geometry.
    - command: napari-binatex.read_medical
      filename_patterns:
        ["*.nii", "*.nii.gz", "*.nrrd", "*.nhdr", "*.mha", "*.mhd", "*.dcm", "*.dicom", "*.ima"]
      accepts_directories: true
  # Writers with more layer types rank lower. The unused optional type ranks these below napari's
  # built-in writers, which remain the default and handle the paths without a suffix.
  writers:
    - command: napari-binatex.write
      display_name: Text grid
      layer_types: ["image", "tracks?"]
      filename_extensions: [.gslib, .sgems, .asc]
    - command: napari-binatex.write
      display_name: Text grid
      layer_types: ["labels", "tracks?"]
      filename_extensions: [.gslib, .sgems, .asc]
  menus:
    napari/file/io_utilities:
      - command: napari-binatex.open_image
      - command: napari-binatex.open_directory
      - command: napari-binatex.open_binary
      - command: napari-binatex.open_points
      - command: napari-binatex.save_layer
      - command: napari-binatex.save_binary
    napari/layers/measure:
      - command: napari-binatex.fit
      - command: napari-binatex.compare
      - command: napari-binatex.measure
      - command: napari-binatex.microstructure
    napari/layers/data:
      - command: napari-binatex.synthesize
    napari/layers/filter:
      - command: napari-binatex.inpaint
    napari/layers/classify:
      - command: napari-binatex.classify
    napari/layers/segment:
      - command: napari-binatex.segment
