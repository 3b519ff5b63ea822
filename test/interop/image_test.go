//go:build interop && linux && amd64

package interop

import (
	"encoding/json"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// imageConfig is what skopeo reads in an image.
type imageConfig struct {
	OS, Architecture string
	Config           struct {
		User                 string
		Entrypoint, Cmd, Env []string
		Labels               map[string]string
	}
}

// builtImage has a user without privileges build this checkout's image, and unpacks the copy that skopeo makes of it.
func builtImage(t *testing.T) (containerImage, imageConfig) {
	t.Helper()
	needMachines(t)
	needPrograms(t, "skopeo", "umoci", "runc")
	dist, dir := os.Getenv(packagesVariable), publicDir(t)
	if dist == "" {
		dist = t.TempDir()
		run(t, "unshare", "--map-user=65534", "--map-group=65534",
			"make", "-C", checkout, "dist", "FORMATS=", "PLATFORMS=", "IMAGES=linux/"+runtime.GOARCH, "DIST="+dist).ok(t)
	}
	found, err := filepath.Glob(dist + "/*_" + runtime.GOARCH + ".oci.tar")
	require.NoError(t, err)
	require.Len(t, found, 1, "images in %s", dist)
	assert.Contains(t, run(t, "env", "-C", dist, "LC_ALL=C", "sha256sum", "-c", "SHA256SUMS").ok(t), filepath.Base(found[0])+": OK")

	var config imageConfig
	require.NoError(t, json.Unmarshal([]byte(run(t, "skopeo", "inspect", "--config", "oci-archive:"+found[0]).ok(t)), &config))
	run(t, "skopeo", "copy", "oci-archive:"+found[0], "oci:"+dir+"/copy:test").ok(t)
	run(t, "umoci", "unpack", "--image", dir+"/copy:test", dir+"/bundle").ok(t)
	return containerImage{root: dir + "/bundle/rootfs", entrypoint: config.Config.Entrypoint, cmd: config.Config.Cmd, env: config.Config.Env}, config
}

func TestDeployImage(t *testing.T) {
	image, config := builtImage(t)
	assert.Equal(t, "linux/"+runtime.GOARCH, config.OS+"/"+config.Architecture)
	assert.Equal(t, "65532:65532", config.Config.User)
	assert.ElementsMatch(t, []string{"tmp", "var/lib/fleetpki", "var/lib/fleetpki-frontend"},
		strings.Fields(run(t, "find", image.root, "(", "!", "-uid", "0", "-o", "-perm", "/022", ")", "-printf", `%P\n`).ok(t)), "what its user can write")
	assert.Contains(t, readFile(t, image.root+"/etc/ssl/certs/ca-certificates.crt"), "-----END CERTIFICATE-----\n-----BEGIN CERTIFICATE-----")

	inImage := func(args ...string) []string {
		return slices.Concat([]string{"-i", image.env[0], "/usr/sbin/chroot", "--userspec", config.Config.User, image.root}, image.entrypoint, args)
	}
	assert.Contains(t, run(t, "env", inImage("version")...).ok(t), " "+config.Config.Labels["org.opencontainers.image.version"]+" ")
	run(t, "env", inImage(image.cmd...)...).fails(t, "there is no CA in /var/lib/fleetpki")
	run(t, "env", inImage("init", "--key-type", "ec-p256")...).ok(t)
	authority := startDaemon(t, "the image's default command", "env", inImage(image.cmd...)...)
	waitFor(t, "the authority", func() bool { return run(t, "env", inImage("status")...).code == 0 }, authority)
	authority.stop(t)
}
