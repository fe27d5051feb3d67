"""The normal form: terms, the rules that give them one spelling, and the emission of new nodes."""
