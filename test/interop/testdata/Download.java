import java.io.FileInputStream;
import java.security.cert.*;
import java.util.*;

/** Prints Java's verdict on each certificate file after the first, which is the bundle, by the CRL that it names. */
public class Download {
    public static void main(String[] files) throws Exception {
        CertificateFactory factory = CertificateFactory.getInstance("X.509");
        Set<TrustAnchor> anchors = new HashSet<>();
        for (Certificate ca : factory.generateCertificates(new FileInputStream(files[0]))) {
            anchors.add(new TrustAnchor((X509Certificate) ca, null));
        }
        for (int i = 1; i < files.length; i++) {
            CertPath path = factory.generateCertPath(List.of(factory.generateCertificate(new FileInputStream(files[i]))));
            try {
                CertPathValidator.getInstance("PKIX").validate(path, new PKIXParameters(anchors));
                System.out.println("GOOD");
            } catch (CertPathValidatorException refusal) {
                System.out.println(refusal.getReason());
            }
        }
    }
}
