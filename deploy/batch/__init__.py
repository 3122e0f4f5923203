"""`polyrank batch`: a file of requests in OpenAI's Batch format, answered by the replicas."""
