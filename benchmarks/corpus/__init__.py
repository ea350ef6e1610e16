"""The cases that benchmarks/diagnosis_corpus.py judges: inputs, correct results and planted bugs."""
