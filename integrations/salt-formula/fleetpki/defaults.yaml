# Every key that the pillar may have, with its default. pillar.example explains them.
package:
  source: null
  version: null
authority:
  init: false
  settings: {}
  files: {}
master:
  package: salt-master
  timeout: 5m
  token: null
  settings:
    listen: "off"
    salt-config: /etc/salt/master
    token-file: /etc/fleetpki/frontend.token
