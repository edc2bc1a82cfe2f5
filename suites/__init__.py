"""What `pytest -m sku` runs. `conformance/catalogue/` lists the cases."""
