# Makes an overlay's `images` also rename the image that the planner gives to workers.
images:
  - kind: Deployment
    path: spec/template/metadata/annotations/worker-image
