#!/bin/sh
export PYTHONPATH=/app
python app.py
