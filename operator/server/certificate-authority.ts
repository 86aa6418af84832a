// @peculiar/x509 requires this polyfill to be loaded first.
import 'reflect-metadata';
import { createPrivateKey, KeyObject, type webcrypto } from 'node:crypto';
import {
  AuthorityKeyIdentifierExtension,
  BasicConstraintsExtension,
  ExtendedKeyUsage,
  ExtendedKeyUsageExtension,
  KeyUsageFlags,
  KeyUsagesExtension,
  SubjectAlternativeNameExtension,
  SubjectKeyIdentifierExtension,
  X509Certificate,
  X509CertificateGenerator,
} from '@peculiar/x509';
import { ValidationError } from '../api/errors.ts';
import { CERTIFICATE_LIFETIME_MS, type TlsCredentials } from '../common/tls.ts';
import { ignoreStatusCode, type KubeClient, type KubeObject } from '../kube/client.ts';

/** The only Secret that the chart lets the operator read. */
export const CA_SECRET = 'apwa-ca';

const ALGORITHM = { name: 'ECDSA', namedCurve: 'P-256', hash: 'SHA-256' };
const MAX_CLOCK_SKEW_MS = 86_400_000;
// RFC 5280's value for no expiration. The root certificate is in every pod spec, so a new one replaces every pod.
const NO_EXPIRATION = new Date('9999-12-31T23:59:59Z');

const generateKeyPair = (): Promise<webcrypto.CryptoKeyPair> =>
  crypto.subtle.generateKey(ALGORITHM, true, ['sign', 'verify']);

function encodeCredentials(certificate: X509Certificate, privateKey: webcrypto.CryptoKey): TlsCredentials {
  return {
    cert: certificate.toString('pem'),
    key: KeyObject.from(privateKey).export({ type: 'pkcs8', format: 'pem' }),
  };
}

export async function createRootCredentials(): Promise<TlsCredentials> {
  const keys = await generateKeyPair();
  const certificate = await X509CertificateGenerator.createSelfSigned({
    name: `CN=${CA_SECRET}`,
    notBefore: new Date(Date.now() - MAX_CLOCK_SKEW_MS),
    notAfter: NO_EXPIRATION,
    keys,
    signingAlgorithm: ALGORITHM,
    extensions: [
      new BasicConstraintsExtension(true, 0, true),
      new KeyUsagesExtension(KeyUsageFlags.keyCertSign, true),
      await SubjectKeyIdentifierExtension.create(keys.publicKey),
    ],
  });
  return encodeCredentials(certificate, keys.privateKey);
}

/** Issues the server certificates of the operator's replicas and of manager pods. */
export class CertificateAuthority {
  /** In PEM. */
  readonly rootCertificate: string;
  readonly #root: X509Certificate;
  readonly #signingKey: webcrypto.CryptoKey;

  constructor({ cert, key }: TlsCredentials) {
    this.rootCertificate = cert;
    this.#root = new X509Certificate(cert);
    this.#signingKey = createPrivateKey(key).toCryptoKey(ALGORITHM, false, ['sign']);
  }

  async issueCredentials(servername: string): Promise<TlsCredentials> {
    const { publicKey, privateKey } = await generateKeyPair();
    const certificate = await X509CertificateGenerator.create({
      subject: `CN=${servername}`,
      issuer: this.#root.subjectName,
      notBefore: new Date(Date.now() - MAX_CLOCK_SKEW_MS),
      notAfter: new Date(Date.now() + CERTIFICATE_LIFETIME_MS),
      publicKey,
      signingKey: this.#signingKey,
      signingAlgorithm: ALGORITHM,
      extensions: [
        new BasicConstraintsExtension(false, undefined, true),
        new KeyUsagesExtension(KeyUsageFlags.digitalSignature, true),
        new ExtendedKeyUsageExtension([ExtendedKeyUsage.serverAuth]),
        new SubjectAlternativeNameExtension([{ type: 'dns', value: servername }]),
        await AuthorityKeyIdentifierExtension.create(this.#root.publicKey),
      ],
    });
    return encodeCredentials(certificate, privateKey);
  }
}

interface Secret extends KubeObject {
  type: string;
  data?: Record<string, string>;
}

/** Reads the root from CA_SECRET, and creates it if it is missing. Among concurrent replicas, the first write wins. */
export async function loadCertificateAuthority(kube: KubeClient): Promise<CertificateAuthority> {
  const { namespace } = kube;
  const secret = await kube.get<Secret>('Secret', namespace, CA_SECRET);
  if (!secret) {
    const { cert, key } = await createRootCredentials();
    const data = { 'tls.crt': btoa(cert), 'tls.key': btoa(key) };
    const metadata = { namespace, name: CA_SECRET };
    await ignoreStatusCode(409, kube.create<Secret>('Secret', { metadata, type: 'kubernetes.io/tls', data }));
    return loadCertificateAuthority(kube);
  }
  try {
    return new CertificateAuthority({ cert: atob(secret.data!['tls.crt']!), key: atob(secret.data!['tls.key']!) });
  } catch {
    throw new ValidationError(
      'InvalidCertificate',
      `The Secret ${namespace}/${CA_SECRET} has no valid tls.crt and P-256 tls.key. Delete it, and the operator creates a new one.`,
    );
  }
}
