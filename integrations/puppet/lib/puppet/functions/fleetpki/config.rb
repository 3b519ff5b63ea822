# frozen_string_literal: true

require 'json'

# Writes settings as JSON under a comment. That is both YAML, which fleetpki reads, and
# HOCON, which Puppet Server reads, and neither takes a quoted value for anything but text.
Puppet::Functions.create_function(:'fleetpki::config') do
  # @param own The settings that a class works out. Those that are undef are left out.
  # @param more The user's further settings, which may not contradict those.
  # @return The text of the file.
  dispatch :config do
    param 'Hash[String, Data]', :own
    optional_param 'Fleetpki::Settings', :more
    return_type 'String'
  end

  def config(own, more = {})
    taken = own.keys & more.keys
    unless taken.empty?
      raise ArgumentError, "the class manages #{taken.join(' and ')} itself; remove that from settings, and use the class's parameters"
    end

    "# Puppet manages this file.\n#{JSON.pretty_generate(own.merge(more).compact)}\n"
  end
end
