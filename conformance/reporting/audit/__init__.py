"""The xfail policy audit: of the registry alone, against stored reports, and of JUnit XML."""
