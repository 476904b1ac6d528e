"""KVFabricConnector in NVIDIA Dynamo's vLLM worker. The manual's page is docs/dynamo-llm-d.md."""
