//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/fleetpki/fleetpki/ca"
)

// The layout of Debian's package.
const (
	puppetServerJar    = "/usr/share/puppetserver/puppetserver.jar"
	puppetServerConfig = "/etc/puppet/puppetserver/"
	facterConfig       = "/etc/facter/facter.conf"
)

const facterSetting = `facts : { blocklist : [ "EC2", "GCE", "az_metadata", "cloud" ] }`

// The analytics service is the one that checks for updates and sends telemetry.
var analyticsService = regexp.MustCompile(`(?m)^.*analytics.*$`)

const puppetConf = `[main]
ssldir = %[1]s/ssl
cadir = %[1]s/ca
certname = localhost
keylength = 4096
autosign = true
`

const puppetServerSettings = `webserver: { ssl-host: "127.0.0.1", ssl-port: %[2]d, client-auth: want }
jruby-puppet: {
  max-active-instances: 1
  ruby-load-path: ["/usr/lib/puppetserver/ruby/vendor_ruby"]
  gem-home: %[1]q"/gems"
  gem-path: ["/usr/lib/puppetserver/vendored-jruby-gems"]
  server-conf-dir: %[1]q"/conf"
  server-code-dir: %[1]q"/code"
  server-var-dir: %[1]q"/var"
  server-run-dir: %[1]q"/run"
  server-log-dir: %[1]q"/log"
}
global: { logging-config: %[1]q"/logging.xml" }
metrics: { server-id: bench }
product: { check-for-updates: false }
dropsonde: { enabled: false }
`

const puppetServerLogging = `<configuration>
<appender name="out" class="ch.qos.logback.core.ConsoleAppender"><encoder><pattern>%level %message%n</pattern></encoder></appender>
<root level="info"><appender-ref ref="out"/></root>
</configuration>`

// hasPuppetServer reports whether it is installed, and safe to start.
func hasPuppetServer() bool {
	if _, err := os.Stat(puppetServerJar); err != nil {
		log.Print("SKIPPED Puppet Server: Debian's puppetserver package is not installed")
		return false
	}
	config, _ := os.ReadFile(facterConfig)
	for line := range strings.Lines(string(config)) {
		if strings.Join(strings.Fields(line), "") == strings.ReplaceAll(facterSetting, " ", "") {
			return true
		}
	}
	log.Printf("SKIPPED Puppet Server, which would dial cloud metadata addresses; put this line in %s:\n%s", facterConfig, facterSetting)
	return false
}

func configurePuppetServer(dir string, port int) error {
	files := map[string]string{
		"conf/puppet.conf":  fmt.Sprintf(puppetConf, dir),
		"conf.d/bench.conf": fmt.Sprintf(puppetServerSettings, dir, port),
		"logging.xml":       puppetServerLogging,
		"run/starts":        "0",

		"code/environments/production/manifests/site.pp": "",
	}
	for _, name := range []string{"conf.d/auth.conf", "conf.d/web-routes.conf", "services.d/bootstrap.cfg", "services.d/ca.cfg"} {
		text, err := os.ReadFile(puppetServerConfig + name)
		if err != nil {
			return err
		}
		files[name] = analyticsService.ReplaceAllString(string(text), "")
	}
	return writeFiles(dir, files)
}

// startPuppetServer runs the packaged server on loopback, with a CA that it makes itself.
func (b *bench) startPuppetServer(ctx context.Context) (*server, *daemon, error) {
	log.Print("starting Puppet Server")
	port, err := freePort()
	if err != nil {
		return nil, nil, err
	}
	path := func(name string) string { return filepath.Join(b.work, "puppetserver", name) }
	if err := configurePuppetServer(path(""), port); err != nil {
		return nil, nil, err
	}
	d, err := b.startDaemon(command(ctx, nil, "java", "-Xms1g", "-Xmx1g", "-Djava.io.tmpdir="+b.work, "-Djruby.lib=/usr/share/jruby/lib",
		"-jar", puppetServerJar, "--config", path("conf.d"), "--bootstrap-config", path("services.d"), "--restart-file", path("run/starts")))
	if err != nil {
		return nil, nil, err
	}
	for deadline := time.Now().Add(patience); ; time.Sleep(200 * time.Millisecond) {
		if starts, _ := os.ReadFile(path("run/starts")); strings.TrimSpace(string(starts)) == "1" {
			break
		}
		if d.exited() || time.Now().After(deadline) {
			return nil, nil, d.failedToStart(errors.New("it never became ready"))
		}
	}
	s, err := newServer("Puppet Server", net.JoinHostPort("localhost", strconv.Itoa(port)),
		path("ca/ca_crt.pem"), path("ssl/certs/localhost.pem"), path("ssl/private_keys/localhost.pem"))
	if err != nil {
		return nil, nil, d.failedToStart(err)
	}
	s.keyType, s.pids = ca.RSA4096, []int{d.cmd.Process.Pid}
	return s, d, nil
}
