"""PEFT adapters, merged into their base. This reads that library's files, and does not need it."""
