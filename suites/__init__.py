"""What `pytest -m sku` runs. `conformance/catalogue.py` lists the cases."""
