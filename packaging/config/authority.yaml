# Settings of fleetpki-authority.service. Each flag in fleetpki-serve(1) is a key.
# `systemctl reload fleetpki-authority` applies policy; the rest needs a restart.
# The user fleetpki must be able to read every file that is named here.

# Other names that agents and frontends reach this machine by.
#name: [puppet, ca.example.com]
#listen: ":8140"
#grpc-listen: ":8141"

# Load balancers that send the PROXY protocol. List no other machine.
#proxy-protocol-from: [10.0.0.5, 10.0.0.6]

# Policy. Without these, every request waits for an admin.
#autosign: /etc/fleetpki/autosign.conf
#salt-autosign: /etc/fleetpki/salt-autosign.conf
#cert-ttl: 5y
#renewal-grace: 30d
#puppet-admin: [foreman.example.com]

# For other services that trust this CA. A short crl-ttl stops the agents that do not refresh their CRL.
#ocsp-listen: :8888
#crl-url: http://ca.example.com:8888/ca.crl
#crl-ttl: 7d

# If the key files are encrypted.
#key-passphrase-file: /etc/fleetpki/key-passphrase

# Salt's REST API for keys.
#salt-api-listen: 127.0.0.1:8000
#salt-api-auth: /etc/fleetpki/salt-api.yaml

# Plain HTTP without a login: let only your monitoring reach it.
#metrics-listen: 127.0.0.1:9140
#log-level: debug
#log-format: json
