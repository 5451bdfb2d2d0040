"""FlexAttention: a function of one score is traced into a program that the library runs."""
