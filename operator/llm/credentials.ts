import type { SecretKeyRef } from '../api/v1alpha1/fields.ts';
import type { ModelSpec } from '../api/v1alpha1/model.ts';
import { RequestError } from './errors.ts';
import type { ReadKey } from './language-model.ts';
import type { Protocol } from './protocol.ts';

export interface Credentials {
  /** The protocol's authentication headers and spec.headers, by lower-case name. */
  headers: Record<string, string>;
  /** Replaces every value that came from a Secret, which a provider's error text can quote. */
  redact: (text: string) => string;
}

/** Returns an empty string for an optional key that is missing. */
async function readSecretValue(ref: SecretKeyRef, readKey: ReadKey): Promise<string> {
  const value = (await readKey(ref))?.trim() ?? '';
  if (value ? !/^[ -~]+$/.test(value) : !ref.optional) {
    const cause = value ? 'contains characters other than printable ASCII' : 'is missing or empty';
    throw new RequestError('stall', 'KeyMissing', `Key "${ref.key}" of Secret "${ref.name}" ${cause}.`);
  }
  return value;
}

export async function loadCredentials(spec: ModelSpec, protocol: Protocol, readKey: ReadKey): Promise<Credentials> {
  const key = spec.apiKeySecretRef ? await readSecretValue(spec.apiKeySecretRef, readKey) : '';
  const headers = protocol.buildHeaders(key);
  const secrets = [key];
  for (const { name, value, secretKeyRef } of spec.headers ?? []) {
    const secret = secretKeyRef ? await readSecretValue(secretKeyRef, readKey) : '';
    if (secret || value !== undefined) headers[name.toLowerCase()] = value ?? secret;
    // A server quotes a token without its authentication scheme.
    secrets.push(secret.replace(/^(Bearer|Basic) +/i, ''));
  }
  // An error is usually JSON, in which a secret is escaped. Longer values go first, because one may contain another.
  const forms = secrets
    .filter(Boolean)
    .flatMap((secret) => [secret, JSON.stringify(secret).slice(1, -1)])
    .sort((a, b) => b.length - a.length);
  const pattern = new RegExp(forms.map((form) => RegExp.escape(form)).join('|'), 'g');
  return { headers, redact: (text) => (forms.length ? text.replace(pattern, '[key]') : text) };
}
