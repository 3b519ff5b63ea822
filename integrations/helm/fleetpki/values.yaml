# The image that `make dist` built, in your registry, with a version's tag or a digest.
image: ""
imagePullSecrets: []

authority:
  # Turn this off for a release that has only frontends, and give each of them `settings.authority`.
  enabled: true
  replicas: 2
  # The one image that may replace the authorities one at a time. Name it only if it keeps the store's format.
  rollingUpgradeTo: ""
  # The names that clients outside the cluster dial. Those of the Service are added.
  names: []
  # The Secret that holds the files of the CA's keys/ directory.
  keysSecret: fleetpki-keys
  # If those files are encrypted, the Secret whose key "passphrase" opens them.
  passphraseSecret: ""
  database:
    # A URL without a password, such as postgres://fleetpki@db.example.com/fleetpki.
    url: ""
    # The Secret whose key "password" has the password. Leave it empty to log in with a client certificate.
    passwordSecret: fleetpki-database
    # The Secret whose key "ca.crt" has the CA of the database's certificate. Without one, the public CAs are trusted.
    caSecret: ""
  # Any flag of `fleetpki serve` that the chart does not set, as in its config file. These go into a ConfigMap.
  settings:
    log-format: json
  service:
    type: ClusterIP
    annotations: {}
    # More ports, as in a Service, such as that of ocsp-listen.
    ports: []
  # These go to fleetpki's container. Use volumes for the files that settings name, and a Secret for a secret one.
  env: []
  volumeMounts: []
  resources:
    requests: {cpu: 100m, memory: 256Mi}
  # These go to the pod.
  volumes: []
  podSecurityContext: {runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Each entry becomes a StatefulSet and a Service, and takes the keys of frontendDefaults.
frontends: {}

frontendDefaults:
  # Another image than the authorities', which holds frontends back while those are upgraded.
  image: ""
  # More than one needs the token of a pool, whose glob matches the pods' names.
  replicas: 1
  # The Secret whose key "token" has the token. It is read only to join.
  tokenSecret: ""
  # Any flag of `fleetpki frontend` that the chart does not set, as in its config file. These go into a ConfigMap.
  settings:
    log-format: json
  # Your compiler or master. These start once the frontend is ready, and stop before it. All of them share the
  # volume at /srv/fleetpki with it, so put the ssldir, or Salt's pki_dir, cachedir and sock_dir, below that.
  # Give each a readinessProbe: the frontend is ready even while they do not serve.
  initContainers: []
  containers: []
  # Each pod claims this twice: for the frontend's identity and replica, and for /srv/fleetpki.
  storage:
    size: 5Gi
    className: ""
  service:
    type: ClusterIP
    annotations: {}
    # More ports, as in a Service, such as Salt's 4505 and 4506.
    ports: []
  # These go to fleetpki's container.
  env: []
  volumeMounts: []
  resources:
    requests: {cpu: 100m, memory: 128Mi}
  # These go to the pod. The frontend writes your server's files, so both must run as one user. The frontend's
  # image does not know that user's name, so leave `user` out of Salt's config, and start salt-master with --user.
  volumes: []
  podSecurityContext: {runAsUser: 65532, runAsGroup: 65532, fsGroup: 65532}
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

monitoring:
  # Both need the Prometheus operator. The rules cover every release, so one of them is enough to install them.
  serviceMonitor: false
  rules: false
  # The labels by which your Prometheus selects those two objects.
  labels: {}
