apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [job.yaml]
# Point these at your registry. deploy/Dockerfile builds both.
images:
  - {name: trainstat, newName: trainstat, newTag: latest}
  - {name: trainstat-torch, newName: trainstat-torch, newTag: latest}
