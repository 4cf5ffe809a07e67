name: segwright
display_name: Segwright
categories: [Annotation, Segmentation]
contributions:
  commands:
    - id: segwright.panel
      title: Paint, train and predict
      python_name: segwright.napari.panel:Panel
  widgets:
    - command: segwright.panel
      display_name: Paint, train and predict
