apiVersion: v2
name: kvfabric
description: Routers, and prefill and decode pools that hand KV over through kvfabric
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.25.0-0"
