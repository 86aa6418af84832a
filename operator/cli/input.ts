import { ValidationError } from '../api/errors.ts';
import { Manifests, type SecretValues } from '../local/manifests.ts';

/** Reads the paths of `-f`, where "-" means standard input. */
export function readManifestFiles(paths: string[]): Promise<Manifests> {
  return Manifests.read(paths, { stdin: () => process.stdin });
}

/** Reads the environment variables that `--secret` flags name, and no others. */
export function readSecretFlags(variablesByRef: Record<string, string> = {}): SecretValues {
  const secrets: SecretValues = Object.create(null) as SecretValues;
  for (const [ref, variable] of Object.entries(variablesByRef)) {
    const [, name, key] = /^(.*?)\/(.*)$/s.exec(ref) ?? [];
    if (name === undefined)
      throw new ValidationError('InvalidFlag', `--secret needs SECRET/KEY=VARIABLE, such as ${ref}/apiKey=MY_KEY.`);
    // The message omits `variable`, which may be the key itself, pasted by mistake.
    if (!process.env[variable])
      throw new ValidationError('InvalidFlag', `--secret ${ref} must name an environment variable that is set.`);
    secrets[name] = { ...secrets[name], [key!]: process.env[variable] };
  }
  return secrets;
}
