{%- from "fleetpki/map.jinja" import fleetpki with context %}
{%- from "fleetpki/macros.jinja" import check, running %}
{%- set authority = fleetpki.authority %}
{%- set paths = ["/usr/bin/fleetpki", "/etc/fleetpki/authority.yaml"] %}
{%- set ready = [{"file": "fleetpki-authority-settings"}] %}

include:
  - fleetpki.package

fleetpki-authority-settings:
  file.serialize:
    - name: /etc/fleetpki/authority.yaml
    - dataset: {{ authority.settings | yaml }}
    - serializer: yaml
    - user: root
    - group: root
    - mode: "0644"
    - require:
      - pkg: fleetpki-package

{%- for name, contents in authority.files.items() %}
{%-   do paths.append("/etc/fleetpki/" ~ name) %}
{%-   do ready.append({"file": "fleetpki-authority-file-" ~ name}) %}

fleetpki-authority-file-{{ name }}:
  file.managed:
    - name: /etc/fleetpki/{{ name }}
    - contents_pillar: fleetpki:authority:files:{{ name }}
    - show_changes: false
    - user: root
    - group: fleetpki
    {#- A policy program has to be executable. #}
    - mode: "{{ '0750' if contents.startswith('#!/') else '0640' }}"
    - require:
      - pkg: fleetpki-package
{%- endfor %}

{%- if authority.init is mapping %}
{#-   A new CA must have the names, the store and the keys that the service will look for. #}
{%-   set flags = {} %}
{%-   for flag in ["name", "store", "kms", "key-passphrase-file"] if flag in authority.settings %}
{%-     do flags.update({flag: authority.settings[flag]}) %}
{%-   endfor %}
{%-   do flags.update(authority.init) %}
{%-   set words = ["fleetpki", "init", "--dir", "/var/lib/fleetpki"] %}
{%-   for flag, values in flags.items() %}
{%-     for value in values | sequence %}
{%-       do words.append(("--" ~ flag ~ "=" ~ value) | quote) %}
{%-     endfor %}
{%-   endfor %}

# Root makes the CA, so that the service cannot read the root's key.
fleetpki-authority-init:
  cmd.run:
    - name: {{ words | join(" ") | yaml_dquote }}
    - unless: test -e /var/lib/fleetpki/ca.pem || test -e /etc/fleetpki/ca-made
    - shell: /bin/sh
    - require: {{ ready | yaml }}
{%-   do ready.append({"cmd": "fleetpki-authority-init"}) %}
{%- endif %}

{{ running("fleetpki-authority", paths, ready) }}

{#- This is not `doctor`, which would fail the run for a fault anywhere in the fleet. #}
{%- set status = "fleetpki status --dir /var/lib/fleetpki" %}
{{ check("fleetpki-authority-answers", status, status, [{"service": "fleetpki-authority-service"}]) }}

# This outlives the data directory, so that losing that brings no new CA.
fleetpki-authority-marker:
  file.managed:
    - name: /etc/fleetpki/ca-made
    - contents: This machine has had a CA, so none is made again. Use fleetpki restore, or remove this file to start afresh.
    - mode: "0644"
    - require:
      - service: fleetpki-authority-service
