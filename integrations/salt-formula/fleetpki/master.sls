{#- The frontend starts first. It refuses a master whose minions it would lock out, and that master
    is then left as it was. It also writes the signature that a signing master reads as it starts. #}
{%- from "fleetpki/map.jinja" import demand, fleetpki, roles with context %}
{%- from "fleetpki/macros.jinja" import check, running %}
{%- set master = fleetpki.master %}
{%- set settings = master.settings %}
{%- set beside_authority = "authority" in roles %}
{%- set salt_config = settings["salt-config"] | quote %}
{%- set data_dir = "/var/lib/fleetpki-frontend" %}
{%- set ready = [{"file": "fleetpki-frontend-settings"}, {"file": "fleetpki-salt-directories"}] %}

{%- if beside_authority %}
{%-   set address = fleetpki.authority.settings.get("grpc-listen", ":8141") %}
{%-   do settings.setdefault("authority", address | regex_replace("^(0\\.0\\.0\\.0|\\[::\\])?:", "localhost:")) %}
{%-   do ready.append({"cmd": "fleetpki-authority-answers"}) %}
{%- endif %}
{%- do demand(settings.get("authority"), ":master:settings:authority", "is missing; give the authority's address, such as ca.example.com:8141") %}

include:
  - fleetpki.package
{%- if beside_authority %}
  - fleetpki.authority
{%- endif %}

{%- if master.package %}
{%-   do ready.append({"pkg": "fleetpki-salt-master-package"}) %}

fleetpki-salt-master-package:
  pkg.installed:
    - name: {{ master.package | yaml_dquote }}
{%- endif %}

# The frontend's unit can write only to those of Salt's directories that exist when it starts.
fleetpki-salt-directories:
  file.directory:
    - names: [/etc/salt/pki, /var/cache/salt]
    - makedirs: true

fleetpki-frontend-settings:
  file.serialize:
    - name: /etc/fleetpki/frontend.yaml
    - dataset: {{ settings | yaml }}
    - serializer: yaml
    - user: root
    - group: root
    - mode: "0644"
    - require:
      - pkg: fleetpki-package

{%- if master.token %}
{%-   do ready.append({"file": "fleetpki-frontend-token"}) %}

fleetpki-frontend-token:
  file.managed:
    - name: {{ settings["token-file"] | yaml_dquote }}
    - contents_pillar: fleetpki:master:token
    - show_changes: false
    - user: root
    - group: root
    - mode: "0600"
    - require:
      - pkg: fleetpki-package

{%- elif beside_authority %}
{%-   do ready.append({"cmd": "fleetpki-frontend-token"}) %}
{%-   set token_file = settings["token-file"] | quote %}

# A token expires, so each run makes a new one until the frontend has joined.
fleetpki-frontend-token:
  cmd.run:
    - name: {{ ("install -m 600 /dev/null " ~ token_file ~ " && fleetpki token create --dir /var/lib/fleetpki --role frontend --name "
                ~ settings.get("name", grains["fqdn"]) | quote ~ " >" ~ token_file) | yaml_dquote }}
    - creates: {{ data_dir }}/frontend/cert.pem
    - shell: /bin/sh
    - require:
      - cmd: fleetpki-authority-answers
{%- endif %}

{{ running("fleetpki-frontend", ["/usr/bin/fleetpki", "/etc/fleetpki/frontend.yaml"], ready) }}

{%- set setup = "fleetpki setup salt --salt-config " ~ salt_config %}

fleetpki-extension:
  cmd.run:
    - name: {{ setup | yaml_dquote }}
    - unless: {{ ("changes=$(" ~ setup ~ ' --dry-run) && [ -z "$changes" ]') | yaml_dquote }}
    - shell: /bin/sh
    - require:
      - service: fleetpki-frontend-service

{%- set config_dir = salt["file.dirname"](settings["salt-config"]) | quote %}
{%- set extension = [config_dir ~ "/fleetpki-extension/*/*.py", config_dir ~ "/master.d/fleetpki-extension.conf"] %}
{{ running("salt-master", extension, [{"cmd": "fleetpki-extension"}]) }}

{%- set doctor = "fleetpki doctor --dir " ~ data_dir ~ " --wait " %}
{{ check("fleetpki-master-serves", doctor ~ master.timeout | quote, doctor ~ "1ms", [{"service": "fleetpki-salt-master-service"}]) }}
