-- Busted's helper. Busted unloads what a spec file required when the file ends; loading the module
-- here keeps one communicator cache for the whole run.
require 'spec.support.route'
require 'spec.support.data'
require 'spec.support.child'
