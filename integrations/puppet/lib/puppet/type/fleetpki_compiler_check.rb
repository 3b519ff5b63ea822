# frozen_string_literal: true

require 'net/http'
require 'openssl'

Puppet::Type.newtype(:fleetpki_compiler_check) do
  @doc = <<-DOC
    @summary Fails the run unless this machine's compiler works. It changes nothing.

    The compiler must answer a request that needs an agent's certificate, and `fleetpki doctor`
    must find no fault at the frontend. A service that runs shows neither.

    @api private
  DOC

  newparam(:certname, namevar: true) { desc "The compiler's certname." }
  newparam(:address) { desc 'The IP address that agents reach.' }
  newparam(:port) { desc 'The port at which agents get catalogs.' }
  newparam(:ssldir) { desc "The compiler's ssldir." }
  newparam(:timeout) { desc 'How many seconds the compiler has to come up.' }

  newproperty(:state) do
    desc 'Whether the compiler works.'
    newvalues(:working)
    defaultto :working

    def retrieve
      resource.problem ? :unready : :working
    end

    def sync
      deadline = Process.clock_gettime(Process::CLOCK_MONOTONIC) + resource[:timeout]
      while (problem = resource.problem)
        raise Puppet::Error, problem if Process.clock_gettime(Process::CLOCK_MONOTONIC) > deadline

        sleep 2
      end
    end
  end

  # Returns why the compiler does not work, or nil.
  def problem
    problems = [request_problem, doctor_problem].compact
    problems.join("\n") unless problems.empty?
  end

  private

  # Puppet Server's stock rules let any agent list the environments, and nobody else.
  def request_problem
    reply = connection.start { |http| http.get('/puppet/v3/environments', 'Accept' => 'application/json') }
    raise "#{reply.code} #{reply.body.to_s[0, 300]}" unless reply.is_a?(Net::HTTPOK)
  rescue StandardError => e
    "the compiler at #{self[:address]}, port #{self[:port]}, does not list its environments for an agent (#{e.message}); " \
      "read Puppet Server's log"
  end

  # The certname may resolve to another machine, or to none, so it serves only to verify the server.
  def connection
    file = ->(name) { File.join(self[:ssldir], name) }
    http = Net::HTTP.new(self[:certname], self[:port], nil)
    http.ipaddr = self[:address]
    http.use_ssl = true
    http.cert = OpenSSL::X509::Certificate.new(File.read(file["certs/#{self[:certname]}.pem"]))
    http.key = OpenSSL::PKey.read(File.read(file["private_keys/#{self[:certname]}.pem"]))
    http.cert_store = OpenSSL::X509::Store.new.add_file(file['certs/ca.pem']).add_file(file['crl.pem'])
    http.cert_store.flags = OpenSSL::X509::V_FLAG_CRL_CHECK | OpenSSL::X509::V_FLAG_CRL_CHECK_ALL
    http
  end

  def doctor_problem
    output = Puppet::Util::Execution.execute(%w[/usr/bin/fleetpki doctor --dir /var/lib/fleetpki-frontend], combine: true)
    output.to_s.strip unless output.exitstatus.zero?
  rescue Puppet::ExecutionFailure => e
    e.message
  end
end
