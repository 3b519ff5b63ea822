# Settings of fleetpki-frontend.service. Each flag in fleetpki-frontend(1) is a key.
# A change needs `systemctl restart fleetpki-frontend`.

# The first start needs the authority, and a token made there with
# `fleetpki token create --role frontend --name THIS-HOST`.
#authority: [ca.example.com:8141]
token-file: /etc/fleetpki/frontend.token
#listen: ":8140"

# The name to join a pool under, if the token has a glob. The default is the host name.
#name: compiler-1

# Load balancers that send the PROXY protocol. List no other machine.
#proxy-protocol-from: [10.0.0.5, 10.0.0.6]

# Beside a Puppet compiler: end TLS for it, or have it reloaded for new files.
#puppet-ssldir: /etc/puppetlabs/puppet/ssl
#puppet-upstream: https://127.0.0.1:18140
#puppet-reload: systemctl reload puppetserver
#puppet-probe: 127.0.0.1:8140
#puppet-link-cert: /etc/puppetlabs/link/cert.pem

# Beside a Salt master.
#salt-config: /etc/salt/master
# Give it only these minions. Where there is no Puppet, `listen` can be "off".
#salt-keys: ["*.eu.example.com"]

# Plain HTTP without a login: let only your monitoring reach it.
#metrics-listen: 127.0.0.1:9141
#log-level: debug
#log-format: json
