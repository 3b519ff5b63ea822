apiVersion: v2
name: fleetpki
description: One certificate authority and key store for Puppet and Salt, on PostgreSQL, with frontends as sidecars
type: application
version: 0.1.0
# Sidecars that start before a pod's other containers, and stop after them, came with 1.29.
kubeVersion: ">=1.29.0-0"
home: https://github.com/fleetpki/fleetpki
keywords: [puppet, salt, pki]
