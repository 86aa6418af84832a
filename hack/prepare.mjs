import { execFileSync } from 'node:child_process';
import { cpSync, existsSync, realpathSync, unlinkSync } from 'node:fs';
import { join } from 'node:path';

const { npm_config_global: global, npm_config_global_prefix: prefix, _PACOTE_NO_PREPARE_: fromGit } = process.env;

function install(directory, ...flags) {
  const local = ['--global=false', `--prefix=${directory}`, '--ignore-scripts', '--no-save'];
  execFileSync(process.execPath, [process.env.npm_execpath, 'install', ...local, ...flags], { stdio: 'inherit' });
}

// For `npm install -g git+URL`, npm prepares its clone with a second install that is global too. That one leaves out the
// build's packages, and replaces the package's directory with a link to the clone, which is about to be deleted.
if (fromGit && global === 'true') {
  install('.', '--include=dev');
  const packageDirectory = join(prefix, process.platform === 'win32' ? '' : 'lib', 'node_modules/apwa');
  if (existsSync(packageDirectory) && realpathSync(packageDirectory) === process.cwd()) {
    unlinkSync(packageDirectory);
    cpSync('package.json', join(packageDirectory, 'package.json'));
    install(packageDirectory, '--omit=dev', '--include=prod');
  }
}
await import('./build.mjs');
await import('./build-types.mjs');
