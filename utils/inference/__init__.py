"""Runs trained models on images and videos, and exports them."""
