"""Faster R-CNN itself: tensors in, tensors out.

Axes in docstrings: N images, H x W pixels, h x w feature map locations, C channels, k anchors per location,
A anchors, R RoIs, G ground-truth boxes, K classes (background is class K), D detections.
A box is float32 (x1, y1, x2, y2) in pixels, on a continuous axis from 0 to W or H. A size is (height, width).

"Section" refers to Ren et al., "Faster R-CNN: Towards Real-Time Object Detection with Region Proposal Networks".
"""
