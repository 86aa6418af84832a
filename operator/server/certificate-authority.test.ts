import { X509Certificate } from 'node:crypto';
import { expect, test } from '@jest/globals';
import { RENEWAL_INTERVAL_MS } from '../common/tls.ts';
import { KubeError } from '../kube/client.ts';
import { loadCertificateAuthority } from './certificate-authority.ts';

function createKubeFake(secret?) {
  return {
    namespace: 'apwa-system',
    get: async () => secret,
    create: async (_kind, created) => {
      if (secret) throw new KubeError(409, 'already exists');
      return (secret = created);
    },
  };
}

test('replicas that start together or later share one root', async () => {
  const kube = createKubeFake();
  const replicas = await Promise.all([loadCertificateAuthority(kube), loadCertificateAuthority(kube)]);
  replicas.push(await loadCertificateAuthority(kube));
  const { publicKey } = new X509Certificate(replicas[0].rootCertificate);
  for (const replica of replicas) {
    expect(replica.rootCertificate).toBe(replicas[0].rootCertificate);
    expect(new X509Certificate((await replica.issueCredentials('apwa')).cert).verify(publicKey)).toBe(true);
  }
});

test('an issued certificate cannot sign others, tolerates clock skew and outlasts failed renewals', async () => {
  const authority = await loadCertificateAuthority(createKubeFake());
  const certificate = new X509Certificate((await authority.issueCredentials('apwa')).cert);
  expect([certificate.ca, certificate.subjectAltName]).toEqual([false, 'DNS:apwa']);
  expect(certificate.validFromDate.getTime()).toBeLessThan(Date.now() - 3_600_000);
  expect(certificate.validToDate.getTime()).toBeGreaterThan(Date.now() + 7 * RENEWAL_INTERVAL_MS);
  expect(new X509Certificate(authority.rootCertificate).validToDate.getUTCFullYear()).toBe(9999);
});

test('a damaged Secret is an error that names it', async () => {
  const kube = createKubeFake({ data: { 'tls.crt': btoa('text'), 'tls.key': btoa('text') } });
  await expect(loadCertificateAuthority(kube)).rejects.toThrow('The Secret apwa-system/apwa-ca has no valid tls.crt');
});
