"""`polyrank bench`: a load generator for any server, and a comparison with llama.cpp and PEFT."""
