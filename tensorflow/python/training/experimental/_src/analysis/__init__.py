"""Proves which ops of a traced step can run on one micro-batch at a time.

Start at `prover.py`. It interprets a `program.Program`, and gives each tensor a
`facts.Fact`. The modules named `*_rules.py` hold one rule for each op type.
"""
