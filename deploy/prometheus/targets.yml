# Hosts of one ring are expected to have the same policies. The label is optional.
- targets: [dev-1.example.com:9477]
  labels: {ring: canary}
- targets: [dev-2.example.com:9477, dev-3.example.com:9477]
  labels: {ring: stable}
