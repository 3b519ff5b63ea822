import java.io.*;
import java.net.URI;
import java.nio.file.*;
import java.security.cert.*;
import java.security.cert.PKIXRevocationChecker.Option;
import java.util.*;

/**
 * Judges certificates with Java's PKIX validator, since keytool checks no chain against CRLs.
 * A question is a line of four fields between tabs: a bundle that ends with its root, a file
 * of CRLs, an OCSP responder to ask instead or nothing, and a certificate. The answer is a line too.
 */
class Judge {
    public static void main(String[] args) throws Exception {
        var questions = new BufferedReader(new InputStreamReader(System.in));
        for (String line; (line = questions.readLine()) != null; ) {
            String[] fields = line.split("\t");
            String verdict = "valid";
            try {
                validate(fields[0], fields[1], fields[2], fields[3]);
            } catch (Exception e) {
                boolean revoked = e instanceof CertPathValidatorException refusal
                    && refusal.getReason() == CertPathValidatorException.BasicReason.REVOKED;
                verdict = revoked ? "revoked" : (e + ": " + e.getCause()).replace('\n', ' ');
            }
            System.out.println(verdict);
        }
    }

    static void validate(String bundle, String crls, String responder, String leaf) throws Exception {
        var factory = CertificateFactory.getInstance("X.509");
        var cas = new ArrayList<>(factory.generateCertificates(read(bundle)));
        var root = (X509Certificate) cas.remove(cas.size() - 1);
        var target = new X509CertSelector();
        target.setCertificate((X509Certificate) factory.generateCertificate(read(leaf)));
        var parameters = new PKIXBuilderParameters(Set.of(new TrustAnchor(root, null)), target);
        for (var contents : List.of(cas, factory.generateCRLs(read(crls)))) {
            parameters.addCertStore(CertStore.getInstance("Collection", new CollectionCertStoreParameters(contents)));
        }
        // The builder would not say that a revocation was why it found no path.
        parameters.setRevocationEnabled(false);
        CertPath path = CertPathBuilder.getInstance("PKIX").build(parameters).getCertPath();

        var validator = CertPathValidator.getInstance("PKIX");
        var revocation = (PKIXRevocationChecker) validator.getRevocationChecker();
        revocation.setOptions(Set.of(Option.NO_FALLBACK, responder.isEmpty() ? Option.PREFER_CRLS : Option.ONLY_END_ENTITY));
        if (!responder.isEmpty()) {
            revocation.setOcspResponder(URI.create(responder));
        }
        parameters.addCertPathChecker(revocation);
        validator.validate(path, parameters);
    }

    static InputStream read(String file) throws IOException {
        return new ByteArrayInputStream(Files.readAllBytes(Path.of(file)));
    }
}
