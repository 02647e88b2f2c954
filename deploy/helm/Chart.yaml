# This file and those in files/ are written by `make generate`. Do not edit them.
apiVersion: v2
name: trainstat
description: trainstat's alerts, dashboards and pod monitor, for the Prometheus Operator and Grafana
version: "0.3.0"
appVersion: "0.3.0"
