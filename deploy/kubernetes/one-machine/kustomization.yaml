# Lets nodes share a machine, whose loss may then be the loss of a majority.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - target: {kind: StatefulSet}
    patch: |
      - {op: remove, path: /spec/template/spec/affinity}
      - {op: remove, path: /spec/template/spec/containers/0/resources/requests/cpu}
