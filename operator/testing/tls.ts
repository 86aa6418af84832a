import { CertificateAuthority, createRootCredentials } from '../server/certificate-authority.ts';

export const authority = new CertificateAuthority(await createRootCredentials());
export const TEST_PEER = { ca: authority.rootCertificate, servername: 'test.apwa' };
export const TEST_CREDENTIALS = await authority.issueCredentials(TEST_PEER.servername);
