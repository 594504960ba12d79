version: 1
name: edge
path: ""
adopt: true
keys:
  source: url
  connection: edge
