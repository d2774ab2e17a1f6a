"""The fine-tuning tasks. Each reads its files, encodes examples, decodes outputs and scores them."""
