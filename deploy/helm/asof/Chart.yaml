apiVersion: v2
name: asof
description: A Raft-replicated log cluster that speaks Kafka's protocol
type: application
version: 0.1.0
appVersion: 0.1.0
# For ordinals that start at 1, and the label that tells a pod its own.
kubeVersion: ">=1.28.0-0"
