"""Importers turn models from other tools into executables."""
