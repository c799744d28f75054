"""The formats of fusion databases: DisruptionPy, JDDB, FAIR-MAST and IMAS."""
