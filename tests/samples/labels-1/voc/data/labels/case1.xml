<annotation><object><name>cell</name><bndbox><xmin>1</xmin><ymin>3</ymin><xmax>8</xmax><ymax>9</ymax></bndbox></object></annotation>
